"""Supervised fine-tuning on chats and plain text."""
