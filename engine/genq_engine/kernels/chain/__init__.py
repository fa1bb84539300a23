"""The stages of the sampling chain that cut a distribution, in plain torch. `Kernels.run_filters` runs them."""
