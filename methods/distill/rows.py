"""A row is read as GRPO's is: a prompt, and a reference answer if there is one."""

from ..grpo.rows import ROWS as ROWS
