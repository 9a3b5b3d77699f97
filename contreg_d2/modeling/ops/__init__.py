"""Operations on boxes, scores and layers that have no weights of their own."""
