from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.api.demo import DemoResult


def summary(result: "DemoResult") -> list[str]:
    from augwise.report.prediction import prediction_sentences

    return [
        f"On the shapes: {prediction_sentences(result.prediction)[0]}",
        f"On next week's: {prediction_sentences(result.later)[0]}",
        "",
        f"The classifier:    {result.export.out}",
        f"Its report:        {result.prediction.report}",
        f"Next week's:       {result.later.report}",
        f"The training run:  {result.report}",
    ]
