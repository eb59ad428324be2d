"""A reward model reads DPO's pairs."""

from ..dpo.rows import ROWS as ROWS
