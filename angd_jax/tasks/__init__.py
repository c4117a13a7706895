"""What is learned: a student, a teacher, their initial overlaps and the inputs."""
