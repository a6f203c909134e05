"""Running a whole conversation again: its turns, its tools' results and a simulated user."""
