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

FILL = 16  # the gray level that a warp brings in
CUTOUT_SIDE = 17

# What a view takes from its partner: this share of every pixel, and all of the box [top, bottom) x [left, right).
MIXED_SHARE = 18
MIXED_BOX = 19  # top, left, bottom, right

# The rest is a list of steps: step i applies the operation at OPERATION + i by the amount at AMOUNT + i.
MAX_STEPS = 10  # four of jitter, then grayscale, which is saturation 0; then up to four of a policy, and Cutout
STEPS = 23  # the length of the list
COLOUR_STEPS = 24  # the length of its first part, jitter and grayscale
CONTRAST_STEP = 25  # the step of that part that needs the image's mean, or the part's length if none does
OPERATION = 26
AMOUNT = OPERATION + MAX_STEPS

COUNT = AMOUNT + MAX_STEPS

# Operations. The first four are numbered as in torchvision's ColorJitter.
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
INVERT, POSTERIZE, THRESHOLD = range(4, 7)  # a posterised level is a multiple of the amount; from it up, invert
AUTOCONTRAST, EQUALIZE, SHARPNESS = range(7, 10)
SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y, ROTATE = range(10, 15)  # by a slope, by pixels, by degrees
CUTOUT = 15  # the amount is the number of the middle pixel
