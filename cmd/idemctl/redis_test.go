package main

import (
	"maps"
	"strings"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/test/testredis"
)

// grades checks doctor's grades for one server. Round trips depend on the machine.
func (c cli) grades(code int, server string, want map[string]grade, flags ...string) {
	c.Helper()
	report, got := c.runJSON[doctorReport](code, append(flags, "doctor")...), map[string]grade{}
	for _, f := range report.Findings {
		if _, asked := want[f.Check]; asked && strings.HasPrefix(f.Server, server) {
			got[f.Check] = f.Grade
		}
	}
	if !maps.Equal(got, want) || report.Fit != (code == exitOK) {
		c.Errorf("doctor %q found %+v, want %v on %s", flags, report, want, server)
	}
}

func TestClusterThroughAnyNode(t *testing.T) {
	t.Parallel()
	cluster := testredis.StartCluster(t, 3, 0)
	c := onRedis(t, "redis://"+cluster.Nodes[0].Addr)
	listsAndResolves(c, idempotency.NewRedisStore(cluster.Client()), 60)
	for _, node := range cluster.Nodes {
		if node.Client().DBSize(t.Context()).Val() == 0 {
			t.Errorf("%s held no record", node.Addr)
		}
		c.grades(exitOK, node.Addr, map[string]grade{"permissions": pass})
	}

	last := cluster.Nodes[2]
	must(t, last.Client().Do(t.Context(), "acl", "setuser", "default", "-eval", "-evalsha", "-scan").Err())
	c.grades(exitFinding, last.Addr, map[string]grade{"permissions": fail})
	c.grades(exitFinding, cluster.Nodes[0].Addr, map[string]grade{"permissions": pass})
	c.says(exitTrouble, "NOPERM", "list")
}

func TestSentinelAndReplicas(t *testing.T) {
	t.Parallel()
	group := testredis.StartSentinel(t, 1, 1)
	c := onRedis(t, "redis://"+group.Addrs()[0]+"?master_name="+testredis.MasterName)
	listsAndResolves(c, idempotency.NewRedisStore(group.Client()), 3)
	c.grades(exitOK, testredis.MasterName, map[string]grade{"replicas": pass, "permissions": pass})
	c.grades(exitOK, testredis.MasterName, map[string]grade{"replicas": warn}, "-replica-acks=0")
	c.grades(exitOK, testredis.MasterName, map[string]grade{"replicas": pass, "permissions": pass}, "-replica-acks=1")

	must(t, group.Master().Client().Do(t.Context(), "acl", "setuser", "default", "-wait").Err())
	c.grades(exitOK, testredis.MasterName, map[string]grade{"replicas": warn, "permissions": pass})

	c.says(exitUsage, "0 or more", "doctor", "-replica-acks=-1")
	c.says(exitUsage, "add ?master_name=", "list", "-redis", group.Addrs()[0])
	replica := onRedis(t, group.Replicas()[0].Addr)
	replica.says(exitTrouble, "is a replica", "list")
	replica.grades(exitFinding, "", map[string]grade{"replicas": fail, "permissions": fail})
}

func TestTLS(t *testing.T) {
	t.Parallel()
	db := testredis.StartTLS(t)
	client := db.Client()
	bundle := client.ConfigGet(t.Context(), "tls-cert-file").Val()["tls-cert-file"]
	c := onRedis(t, "rediss://"+db.Addr+"?max_retries=-1&dialer_retries=1")
	listsAndResolves(c, idempotency.NewRedisStore(client), 3, "-tls-ca", bundle)
	c.says(exitTrouble, "certificate", "list")

	must(t, client.ConfigSet(t.Context(), "tls-ca-cert-file", bundle).Err())
	must(t, client.ConfigSet(t.Context(), "tls-auth-clients", "yes").Err())
	c.run(exitTrouble, "doctor", "-tls-ca", bundle)
	c.run(exitOK, "doctor", "-tls-ca", bundle, "-tls-cert", bundle, "-tls-key", bundle)
}

func TestDoctorGradesSettings(t *testing.T) {
	t.Parallel()
	db := testredis.Start(t, "--appendonly", "yes", "--appendfsync", "always")
	c, client := onRedis(t, db.Addr), db.Client()
	set := func(name, value string) { must(t, client.ConfigSet(t.Context(), name, value).Err()) }

	c.grades(exitOK, db.Addr, map[string]grade{"version": pass, "eviction": pass, "persistence": pass, "replicas": warn, "permissions": pass})
	c.says(exitOK, "s from here", "doctor")
	c.grades(exitFinding, db.Addr, map[string]grade{"replicas": fail}, "-replica-acks=1", "-timeout=1s")
	set("appendfsync", "everysec")
	set("maxmemory-policy", "volatile-lru")
	c.grades(exitOK, db.Addr, map[string]grade{"eviction": warn, "persistence": warn})
	set("maxmemory", "1gb")
	c.grades(exitFinding, db.Addr, map[string]grade{"eviction": fail, "permissions": pass})
	c.grades(exitOK, db.Addr, map[string]grade{"eviction": warn}, "-allow-eviction")
	c.run(exitOK, "list")

	db.Pause()
	defer db.Resume()
	c.says(exitTrouble, db.Addr, "doctor", "-timeout=100ms")
}

func TestDoctorUnderAnACL(t *testing.T) {
	t.Parallel()
	db := testredis.Start(t)
	admin := db.Client()
	must(t, admin.Do(t.Context(), "acl", "setuser", "app", "on", ">p@ss/word", "~idem:*", "+@all", "-info", "-config", "-scan").Err())
	must(t, admin.ConfigSet(t.Context(), "requirepass", "another").Err())

	c := onRedis(t, "redis://app:p%40ss%2Fword@"+db.Addr)
	c.grades(exitOK, db.Addr, map[string]grade{"version": warn, "eviction": warn, "persistence": warn, "permissions": warn})
	if out := c.says(exitFinding, "permissions fail", "doctor", "-store-prefix=other:"); strings.Contains(out, "word") {
		t.Errorf("the password was printed: %s", out)
	}
	c.says(exitTrouble, "WRONGPASS", "doctor", "-redis", "redis://app:wrong@"+db.Addr)
	c.says(exitTrouble, "NOAUTH", "doctor", "-redis", db.Addr)
}
