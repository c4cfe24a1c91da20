"""Score predictions against measurements, and fit the constants to them."""
