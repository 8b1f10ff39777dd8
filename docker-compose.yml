services:
  shapeserve:
    build: .
    ports:
      - "127.0.0.1:8000:8000"
    volumes:
      - ./models:/models:ro
      - state:/state
    environment:
      SHAPESERVE_API_KEY: ${SHAPESERVE_API_KEY:-}
      SHAPESERVE_ADMIN_KEY: ${SHAPESERVE_ADMIN_KEY:-}
    restart: unless-stopped
    stop_grace_period: 30s

volumes:
  state:
