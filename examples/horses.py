"""Generate horses and ships, with an ImageNet classifier as the only source of labels."""

import ppap_framework as ppap

if __name__ == "__main__":
    result = ppap.run("classifier", ["horse", "ship"] * 4, out="horses")
    print(f"{len(result.images)} images in {result.seconds:.0f} s; see horses/grid.png")
