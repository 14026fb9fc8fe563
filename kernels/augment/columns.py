"""The columns of a parameter row: all that a renderer needs to know about one view of one image."""

# Geometry is the same six columns for each axis, found at VERTICAL + column and at HORIZONTAL + column.
VERTICAL, HORIZONTAL = 0, 6
START = 0  # Cut the source from here...
EXTENT = 1  # ...for this many pixels,
RESIZED = 2  # resize the cut to this length,
OFFSET = 3  # keep `size` pixels from here,
SHIFT = 4  # read them this far ahead, with black beyond their ends,
FLIP = 5  # and reverse them if this is 1.

BICUBIC = 12  # 0 or 1
BLUR_SIGMA = 13
BLUR_RADIUS = 14  # 0 for no blur
SOLARIZE = 15  # 0 or 1

# Colour is a list of steps: step i applies the operation at OPERATION + i by the amount at AMOUNT + i.
MAX_STEPS = 5  # four of jitter, then grayscale, which is saturation 0
STEPS = 16  # the length of the list
CONTRAST_STEP = 17  # the step that needs the image's mean, or the length of the list if none does
OPERATION = 18
AMOUNT = OPERATION + MAX_STEPS

COUNT = AMOUNT + MAX_STEPS

# Operations, numbered as in torchvision's ColorJitter.
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
