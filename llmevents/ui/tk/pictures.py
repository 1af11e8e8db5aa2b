"""Images for Tk, which reads PNG and GIF."""

import math
import struct
import tkinter as tk

from llmevents import Image
from llmevents.ui.pieces import IMAGE_BOX, MAX_IMAGE_PIXELS

# These say where each format's header has the size, which is checked before any memory is taken.
_SIZES = {b"\x89PNG": (">II", 16), b"GIF8": ("<HH", 6)}


def load_picture(master: tk.Misc, image: Image) -> tk.PhotoImage | None:
    data = image.data or b""
    try:
        layout, offset = _SIZES[data[:4]]
        width, height = struct.unpack_from(layout, data, offset)
        if width * height > MAX_IMAGE_PIXELS:
            return None
        step = math.ceil(max(width / IMAGE_BOX[0], height / IMAGE_BOX[1], 1))
        return tk.PhotoImage(master=master, data=data).subsample(step)
    except (KeyError, struct.error, tk.TclError):
        return None
