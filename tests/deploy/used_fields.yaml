# This is not KubeRay's schema. It has only the fields of RayCluster that the manifests use, so that a test fails
# on any other. Before you add one, validate against the published schema, as api_server.py describes.
# What stands for a part of a pod is left open here, and is validated as a pod.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rayclusters.ray.io
spec:
  group: ray.io
  names: {kind: RayCluster, plural: rayclusters}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                rayVersion: &text {type: string}
                enableInTreeAutoscaling: {type: boolean}
                autoscalerOptions:
                  type: object
                  properties:
                    version: {type: string, enum: [v2]}
                    idleTimeoutSeconds: &number {type: integer}
                    securityContext: &part-of-a-pod {type: object, x-kubernetes-preserve-unknown-fields: true}
                    env: {type: array, items: *part-of-a-pod}
                    volumeMounts: {type: array, items: *part-of-a-pod}
                headGroupSpec:
                  type: object
                  properties:
                    rayStartParams: &texts {type: object, additionalProperties: *text}
                    template: &template
                      type: object
                      properties:
                        metadata: {type: object, properties: {annotations: *texts}}
                        spec: *part-of-a-pod
                workerGroupSpecs:
                  type: array
                  items:
                    type: object
                    properties:
                      groupName: *text
                      labels: *texts
                      minReplicas: *number
                      maxReplicas: *number
                      numOfHosts: *number
                      rayStartParams: *texts
                      template: *template
