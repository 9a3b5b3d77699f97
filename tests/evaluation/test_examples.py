from contreg_d2.evaluation.examples import suspect_labels, worst_false_alarms, worst_misses
from contreg_d2.runtime.acceptance import AcceptanceRule
from tests.evaluation.made_up import NAMES, defective, good, judged, predicted, square


def test_wrong_verdicts_come_before_wrong_boxes():
    stopped = predicted([(square(0), 0), (square(100), 0)], [(square(0), 0, 0.9), (square(300), 1, 0.99)])
    split = judged(
        [stopped, defective(0.4), defective(0.9), defective(0), good(0.6), good(0.1)], AcceptanceRule(0.5)
    )
    misses = worst_misses(split)
    assert [(m.image, m.label.corners, m.detection and m.detection.score) for m in misses] == [
        (3, square(0), None),
        (1, square(0), 0.4),
        (0, square(100), None),
    ]
    assert [(a.image, a.finding) for a in worst_false_alarms(split)] == [
        (4, "good part fails"),
        (0, "false alarm on a defective part"),
    ]


def test_each_kind_of_bad_label_is_named_once_and_sound_ones_are_not():
    sure = (square(0), 0, 0.9)
    predictions = [
        predicted([(square(0), 0)], [sure, (square(0), 1, 0.2), (square(5), 0, 0.3)]),
        predicted([(square(0), 1)], [sure, (square(0), 1, 0.02)]),
        predicted([(square(18), 0)], [sure]),
        predicted([(square(200), 0)], [sure, (square(2), 1, 0.6), (square(200), 0, 0.9)]),
        predicted([(square(0, side=200), 0)], [sure], crowd=True),
        predicted([(square(0), 2)], [sure]),
        predicted(),
    ]
    suspects = sorted(suspect_labels(predictions, NAMES), key=lambda suspect: suspect.image)
    assert [(s.image, s.finding, s.label and s.label.name, s.detection.name) for s in suspects] == [
        (1, "wrong class", "scratch", "pit"),
        (2, "wrong box", "pit", "pit"),
        (3, "missing label", None, "pit"),
    ]
