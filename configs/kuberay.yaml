# NEVER RUN. It needs the KubeRay operator, the Dockerfile's image, and a key:
#   kubectl create secret generic epd --from-literal=api-key=...
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: epd}
spec:
  entrypoint: python -m epd serve --config /app/configs/cluster.yaml
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "60"}
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # the gateway runs here, and no worker
      template:
        metadata:
          labels: {app: epd-gateway}
        spec:
          containers:
            - name: head
              image: epd
              env:
                - name: EPD_API_KEY
                  valueFrom: {secretKeyRef: {name: epd, key: api-key}}
              resources: {limits: {cpu: "4", memory: 16Gi}}
              # These probe Ray and not epd: KubeRay submits the job only once the head is ready.
              readinessProbe: {tcpSocket: {port: 8265}, periodSeconds: 5}
              livenessProbe: {tcpSocket: {port: 6379}, initialDelaySeconds: 60, periodSeconds: 10}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: epd
                resources: {limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "2"}}
---
apiVersion: v1
kind: Service
metadata: {name: epd}  # point the load balancer's health check at /health
spec:
  selector: {app: epd-gateway}
  ports: [{name: http, port: 8000, targetPort: 8000}]
