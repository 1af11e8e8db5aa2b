"""The parts of the assembler: what blocks hold, and how calls and endings are judged."""
