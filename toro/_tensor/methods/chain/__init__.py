"""Links for a chain: calling, checking, looking and tracking."""
