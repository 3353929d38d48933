"""Integer index computation: from expert ids to capacity slots and sorted rows."""
