"""The generated files and their contents."""

from pathlib import Path

import yaml

from hack.generate import crd, reference, troubleshooting

ROOT = Path(__file__).parents[2]
_NOTICE = "Generated from operator/elasticjob by `make generate`. Do not edit."


def generated_files() -> dict[str, str]:
    definition = crd.definition()
    # In templates/, Helm upgrades it; in a chart's crds/ it never would.
    kept = definition | {"metadata": definition["metadata"] | {"annotations": {"helm.sh/resource-policy": "keep"}}}
    return {
        "crds/elasticjobs.yaml": _yaml(definition),
        "charts/elasticjob/templates/crd.yaml": f"{{{{- if .Values.crd.install }}}}\n{_yaml(kept)}{{{{- end }}}}\n",
        "docs/api.md": f"<!-- {_NOTICE} -->\n{reference.page(definition)}",
        "docs/troubleshooting.md": f"<!-- {_NOTICE} -->\n{troubleshooting.page()}",
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _yaml(document: object) -> str:
    return f"# {_NOTICE}\n" + yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=200)
