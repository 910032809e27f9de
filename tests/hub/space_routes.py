"""A Space's settings and state. Nothing is built or run: tests read `repo.space`, and may set its stage."""

from tests.hub.messages import REPO_ID, route

SPACE = rf"/api/(?P<kind>space)s/{REPO_ID}"
MICRO_DOLLARS_A_MINUTE = {"cpu-basic": 0, "cpu-upgrade": 500, "t4-small": 7000}  # made up


@route("job-prices", "GET", "/api/jobs/hardware")
@route("space-prices", "GET", "/api/spaces/hardware")
def prices(hub, request):
    def offer(name, cost):
        price = {"unitCostMicroUSD": cost, "unitCostUSD": cost / 1e6, "unitLabel": "minute"}
        return {"name": name, "prettyName": name, "cpu": "2 vCPU", "ram": "16 GB", **price}

    return [offer(name, cost) for name, cost in MICRO_DOLLARS_A_MINUTE.items()]


@route("space-runtime", "GET", SPACE + "/runtime", "read")
def runtime(hub, request, repo):
    space = repo.space
    hardware = {"current": space.hardware if space.stage == "RUNNING" else None, "requested": space.hardware}
    return {"stage": space.stage, "hardware": hardware, "gcTimeout": space.sleep_time}


@route("space-pause", "POST", SPACE + "/pause", "write")
def pause(hub, request, repo):
    repo.space.stage = "PAUSED"
    return runtime(hub, request, repo)


@route("space-restart", "POST", SPACE + "/restart", "write")
def restart(hub, request, repo):
    repo.space.restart()
    return runtime(hub, request, repo)


@route("space-hardware", "POST", SPACE + "/hardware", "write")
def request_hardware(hub, request, repo):
    repo.space.hardware = request.json["flavor"]
    repo.space.sleep_time = request.json.get("sleepTimeSeconds", repo.space.sleep_time)
    repo.space.restart_unless_paused()
    return runtime(hub, request, repo)


@route("space-sleep-time", "POST", SPACE + "/sleeptime", "write")
def set_sleep_time(hub, request, repo):
    repo.space.sleep_time = request.json["seconds"]
    return runtime(hub, request, repo)


@route("space-settings", "GET", SPACE + "/(?P<table>variables)", "read")
@route("space-settings", "GET", SPACE + "/(?P<table>secrets)", "write")
def read_table(hub, request, repo, table):
    return {key: {"value": value} if table == "variables" else {} for key, value in getattr(repo.space, table).items()}


@route("space-settings", "POST", SPACE + "/(?P<table>secrets|variables)", "write")
def add_to_table(hub, request, repo, table):
    getattr(repo.space, table)[request.json["key"]] = request.json["value"]
    repo.space.restart_unless_paused()
    return read_table(hub, request, repo, table)


@route("space-settings", "DELETE", SPACE + "/(?P<table>secrets|variables)", "write")
def delete_from_table(hub, request, repo, table):
    getattr(repo.space, table).pop(request.json["key"], None)
    repo.space.restart_unless_paused()
    return read_table(hub, request, repo, table)
