"""Pickles of format 1 name this module and class, so both must stay."""

from .common import EmbeddedFile as Parcel

__all__ = ["Parcel"]
