# Replicas on Ray Serve, under the KubeRay operator. Needs storage.yaml and the Secret
# shapeserve-keys; see docs/scaling.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: shapeserve-ray
spec:
  # On its own, this is also a config file for `serve deploy`.
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000, keep_alive_timeout_s: 620}
    logging_config: {enable_access_log: false}
    applications:
      - name: shapeserve
        import_path: shapeserve.cli.ray_serve:build
        args:
          path: /models  # or a URL, such as s3://BUCKET/PREFIX; then drop the models volume
          state_dir: /state
          replicas: 2
          max_replicas: 20
          replica_cpus: 1
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      # The builder may run on any node, so the head has the same keys and volumes as the workers.
      template: &pod
        spec:
          # Or a Service named shapeserve would put SHAPESERVE_PORT=tcp://... in the environment.
          enableServiceLinks: false
          terminationGracePeriodSeconds: 35
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000  # of Ray's images
            fsGroup: 100
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: shapeserve-ray:0.1.0  # built from ray.Dockerfile, and pushed to your registry
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # Ray sends one report even when reporting is off. Nothing listens here.
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9/"}
                - name: SHAPESERVE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: shapeserve-keys, key: api-key}
                - name: SHAPESERVE_ADMIN_KEY
                  valueFrom:
                    secretKeyRef: {name: shapeserve-keys, key: admin-key}
              envFrom:  # a URL's credentials, such as AWS_ACCESS_KEY_ID or HF_TOKEN
                - secretRef: {name: shapeserve-source, optional: true}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: models, mountPath: /models, readOnly: true}
                - {name: state, mountPath: /state}
          volumes:
            - name: models
              persistentVolumeClaim: {claimName: shapeserve-models}
            - name: state
              persistentVolumeClaim: {claimName: shapeserve-state}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 10
        rayStartParams: {}
        template: *pod
