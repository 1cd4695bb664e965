"""Plans and reports for people to read."""
