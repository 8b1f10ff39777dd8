services:
  shapeserve: &shapeserve
    build: .
    ports:
      - "127.0.0.1:8000:8000"
    volumes:
      - ./models:/models:ro
      - state:/state
    environment:
      SHAPESERVE_API_KEY: ${SHAPESERVE_API_KEY:-}
      SHAPESERVE_ADMIN_KEY: ${SHAPESERVE_ADMIN_KEY:-}
      SHAPESERVE_SEQUENCE_IDS: "true"  # this is the only server
    restart: unless-stopped
    stop_grace_period: 30s

  # In place of the one above: docker compose up --build --wait shapeserve-cuda
  shapeserve-cuda:
    <<: *shapeserve
    profiles: [cuda]
    build:
      context: .
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  state:
