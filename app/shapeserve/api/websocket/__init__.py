"""`/models/{id}/stream`: each message is a predict body, and the connection is the sequence."""
