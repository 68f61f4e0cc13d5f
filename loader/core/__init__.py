"""Values that every folder shares, and facts about the machine. Importing it imports nothing."""
