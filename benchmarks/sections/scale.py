"""The cost model on paper: its error against published speed-ups, and what it predicts for large pools."""

import itertools
import statistics
from typing import Any

from ...dist_backend.planning.config import ParallelConfig
from ...dist_backend.planning.hardware import FABRICS
from ...dist_backend.planning.simulation import Cluster, best, speed_up_without_overlap
from ..figures import figure
from ..published import FLUX, HEADLINES, REPORTS, WAN, WORKLOADS

_GPUS = {"nvlink": "h100", "pcie": "rtx4090", "ethernet": "rtx4090"}


def simulate_scale(*unused: Any) -> dict[str, Any]:
    figures, errors = [], []
    for report in REPORTS:
        model_shape, work = WORKLOADS[report.workload]
        for split, published in report.speed_ups.items():
            cluster = Cluster(report.gpu, report.fabric, split.workers)
            predicted = speed_up_without_overlap(cluster, split, work, model_shape)
            errors.append(predicted / published - 1)
            detail = f"published {published:.2f}, {errors[-1]:+.0%}"
            figures.append(figure(f"{report.name}, {split}: simulated speed-up", predicted, detail=detail))
    figures.append(figure("mean size of the error", statistics.fmean(map(abs, errors))))
    figures.append(figure("largest error", max(errors, key=abs)))
    for (rival, name, gpu, link, theirs), count in itertools.product(HEADLINES, (2, 4, 8)):
        model_shape, work = WORKLOADS[name]
        split, _, speed_up = best(Cluster(gpu, link, count), ParallelConfig(), work, model_shape)
        detail = f"{split}; {rival} published {theirs[count]}" if count in theirs else str(split)
        figures.append(figure(f"{name}, {count} {gpu}: our simulated speed-up", speed_up, detail=detail))
    for name, fabric, count in itertools.product((WAN, FLUX), FABRICS, (8, 16, 64)):
        model_shape, work = WORKLOADS[name]
        split, _, speed_up = best(Cluster(_GPUS[fabric], FABRICS[fabric], count), ParallelConfig(), work, model_shape)
        title = f"{name}, {count} {_GPUS[fabric]} on {fabric}: simulated speed-up"
        figures.append(figure(title, speed_up, detail=str(split)))
    return {"job": "SIMULATED: nothing here was run or measured.", "figures": figures, "absent": []}
