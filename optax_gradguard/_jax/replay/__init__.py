"""Running a traced program one operation at a time, and getting it ready for that."""
