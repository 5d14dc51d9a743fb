from tpu_detection.core.log_rows import EvaluationRow, TrainingRow, parse_row


def test_rows_are_stored_flat_and_no_loss_hides_another_key():
    row = TrainingRow(3, 0.1, 5.0, {"box": 2.0, "lr": 3.0}, 1.0, 8.0, 0.5)
    assert parse_row(row.to_dict() | {"time": 1}) == row._replace(losses={"box": 2.0, "loss_lr": 3.0})
    assert parse_row({"step": 3, "box_ap": 40.0, "time": 1}) == EvaluationRow(3, {"box_ap": 40.0})
