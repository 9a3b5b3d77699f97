"""Running trained models on labelled data: to score, compare, calibrate and quantise them."""
