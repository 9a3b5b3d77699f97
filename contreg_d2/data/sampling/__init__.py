"""From a data set to the stream of augmented samples that training sees."""
