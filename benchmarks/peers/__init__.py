"""The other servers. Each `*_app.py` is a script that runs in its server's own environment."""
