"""The routes that FastAPI dispatches and documents."""
