"""Inference through a model's hooks."""

from fastapi import APIRouter

router = APIRouter(tags=["Inference"])
