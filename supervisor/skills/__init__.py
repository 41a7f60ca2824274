"""The operator's skills: who has which, and their copies in sandboxes."""
