# Teaches Argo CD an ElasticJob's health:
#   kubectl patch configmap argocd-cm --namespace argocd --type merge --patch-file examples/argocd/argocd-cm.yaml
data:
  resource.customizations.health.elasticjob.dev_ElasticJob: |
    if obj.status == nil or obj.status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator."}
    end
    -- The first of these conditions that is true decides. A job that trains on fewer nodes than it wants is healthy.
    local meanings = {
      {"Stalled", "Degraded"}, {"Succeeded", "Healthy"}, {"Suspended", "Suspended"},
      {"Running", "Healthy"}, {"Reconciling", "Progressing"},
    }
    for _, meaning in ipairs(meanings) do
      for _, condition in ipairs(obj.status.conditions or {}) do
        if condition.type == meaning[1] and condition.status == "True" then
          return {status = meaning[2], message = condition.message}
        end
      end
    end
    return {status = "Progressing", message = "Waiting for the operator."}
