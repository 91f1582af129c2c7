"""What each prompt did, for the sidebar and the history."""
