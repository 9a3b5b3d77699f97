# A small DETR whose queries a dense head proposes.
MODEL:
  DETR:
    IN_FEATURES: [res3, res4, res5]
    QUERIES: proposed
    CLASS_LOSS: iou_aware
    NUM_QUERIES: 0
    HIDDEN_DIM: 64
    NUM_HEADS: 4
    FEEDFORWARD_DIM: 256
    ENCODER_LAYERS: 1
    DECODER_LAYERS: 2
    DROPOUT: 0.0
    CLASS_WEIGHT: 2.0
    DENSE_WEIGHT: 2.0
  CONTINUITY:
    DETECTOR: Detr
    SOURCES: [res3, res4, encoder]
