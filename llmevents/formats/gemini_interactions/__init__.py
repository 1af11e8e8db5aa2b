"""Google's Interactions API."""

MEDIA = ("image", "audio", "video", "document")
