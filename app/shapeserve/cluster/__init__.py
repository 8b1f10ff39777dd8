"""Start processes: the supervisor, its workers, and the rehearsals of model loads."""
