"""Arrays to and from the bytes of requests and replies."""

Body = bytes | bytearray
