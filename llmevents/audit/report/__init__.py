"""What `llmevents audit` shows, adds up and exports."""
