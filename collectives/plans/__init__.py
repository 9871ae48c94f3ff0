"""What each collective moves, as data. Nothing here touches a process or a byte."""
