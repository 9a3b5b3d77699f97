"""Training speed beside other tools, under the same conditions."""
