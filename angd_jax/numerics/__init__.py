"""General numerical routines, independent of tasks and learning rules."""
