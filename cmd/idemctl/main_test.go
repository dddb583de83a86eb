package main

import (
	"encoding/json"
	"errors"
	"log/slog"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"
	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/test/daemon"
)

func TestMain(m *testing.M) {
	logging.Disable()
	if addr := os.Getenv(victimVariable); addr != "" {
		serveUntilKilled(addr)
		return
	}
	goleak.VerifyTestMain(m)
}

// cli runs the command within the test, with only the variables that it is given.
type cli struct {
	*testing.T
	variables map[string]string
	stdin     string
}

func onRedis(t *testing.T, url string) cli {
	return cli{T: t, variables: map[string]string{redisVariable: url}}
}

// run checks the exit code and returns all output.
func (c cli) run(want int, args ...string) string {
	c.Helper()
	var out strings.Builder
	getenv := func(name string) string { return c.variables[name] }
	if code := run(c.Context(), args, environment{getenv, strings.NewReader(c.stdin), &out, &out}); code != want {
		c.Fatalf("idemctl %q exited with %d, want %d:\n%s", args, code, want, &out)
	}
	return out.String()
}

// says also checks that the output holds text, whatever its alignment.
func (c cli) says(want int, text string, args ...string) string {
	c.Helper()
	out := c.run(want, args...)
	if !strings.Contains(strings.Join(strings.Fields(out), " "), text) {
		c.Errorf("idemctl %q did not say %q:\n%s", args, text, out)
	}
	return out
}

func (c cli) runJSON[R any](want int, args ...string) (report R) {
	c.Helper()
	must(c.T, json.Unmarshal([]byte(c.run(want, append(args, "-json")...)), &report))
	return report
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newGuard(t *testing.T, store idempotency.Store, options ...idempotency.Option) *idempotency.Guard {
	options = append(options, idempotency.WithLogger(slog.New(slog.DiscardHandler)), idempotency.WithStoreTimeout(patience))
	guard, err := idempotency.New(store, idempotency.ScopeFromMetadata("x-user-id"), options...)
	must(t, err)
	t.Cleanup(func() { must(t, guard.Close()) })
	return guard
}

func serve(t *testing.T, server *grpc.Server) (addr string) {
	listener, err := net.Listen("tcp", daemon.Addr(0))
	must(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return listener.Addr().String()
}

// closedPort is reserved for the test, and nothing listens on it.
func closedPort(t *testing.T) string { return daemon.Addr(daemon.ReservePort(t)) }

const someName = "AAAAAAAAAAAAAAAAAAAAAA"

func TestHelp(t *testing.T) {
	t.Parallel()
	c := cli{T: t}
	c.says(exitUsage, "Commands:")
	for _, command := range commands {
		c.says(exitOK, command.summary, "--help")
		c.says(exitOK, "Usage: idemctl "+command.name, "help", command.name)
		c.says(exitOK, "-json", command.name, "-h")
	}
}

func TestBadArgumentsNameTheirCause(t *testing.T) {
	t.Parallel()
	c, redis := cli{T: t}, "-redis="+closedPort(t)
	for cause, line := range map[string]string{
		"no command":               "inspcet",
		"no store is given":        "list",
		"no Redis is given":        "doctor",
		"has no host":              "list -redis redis:///0",
		"choose one":               "list -postgres x " + redis,
		"unknown flag -reddis":     "list -reddis x",
		"-redis needs a value":     "list -redis",
		"-timeout has a bad":       "list -timeout soon",
		"-timeout must be":         "list -timeout 0s " + redis,
		"need a rediss://":         "list -tls-ca ca.pem " + redis,
		"invalid URL scheme":       "list -redis http://" + closedPort(t),
		"too many arguments":       "inspect a b",
		"either a record name":     "inspect -key k " + someName,
		"no record name":           "inspect order-42",
		"-method or -job":          "inspect -scope ann -key k",
		"not a full method name":   "inspect -scope ann -key k -method Create",
		"-scope is needed":         "inspect -key k -method a.B/C",
		"the key is empty":         "inspect -scope ann -method a.B/C",
		"up to 64 letters":         "inspect -scope ann -key k -method a.B/C -prefix {a}",
		"-job cannot go with":      "inspect -scope ann -key k -job j -shared",
		"-as must be":              "resolve " + someName,
		"without -step, undone":    "resolve -as undone -step sms " + someName,
		"it is empty":              "resolve -as released -step= " + someName,
		"or a filter such as":      "resolve -as released " + redis,
		"cannot go with one":       "resolve -as released -state failed " + someName,
		"is not one of":            "list -state broken",
		"want name=value":          "list -label 42",
		"once for each name":       "list -label a=1 -label a=2",
		"neither a duration":       "list -older-than 2d",
		"-descriptors or -server":  "lint",
		"no such file":             "lint -descriptors missing.binpb",
		"not a binary descriptor":  "lint -descriptors main.go",
		"protos have no methods":   "lint -descriptors -",
		"-header must be":          "lint -header x -server " + closedPort(t),
		"holds no PEM certificate": "lint -tls-ca main.go -server " + closedPort(t),
	} {
		c.says(exitUsage, cause, strings.Fields(line)...)
	}
}

func TestErrorsAreJSONWhenAsked(t *testing.T) {
	t.Parallel()
	for _, line := range []string{"list", "list -bogus", "bogus"} {
		if failure := (cli{T: t}).runJSON[map[string]string](exitUsage, strings.Fields(line)...); failure["error"] == "" {
			t.Errorf("%s: no error in %v", line, failure)
		}
	}
}

func TestNoPasswordIsPrinted(t *testing.T) {
	t.Parallel()
	addr := closedPort(t)
	for line, code := range map[string]int{
		"list -redis redis://:hunter2@ADDR?max_retries=-1&dialer_retries=1": exitTrouble,
		"list -postgres postgres://ann:hunter2@ADDR/shop":                   exitTrouble,
		"list -postgres postgres://ann:hunter2@ADDR/shop?sslmode=odd":       exitUsage,
		"list -postgres password=hunter2":                                   exitUsage,
		"list -redis redis://:hunter2%@ADDR":                                exitUsage,
		"list -redis redis://:hunter2/x@ADDR":                               exitUsage,
		"list -redis redis://ADDR/hunter2@ADDR":                             exitUsage,
		"list -redis redis://ADDR?hunter2@ADDR":                             exitUsage,
		"list -redis redis://ADDR#hunter2@ADDR":                             exitUsage,
		"list -redis redis://ADDR?master_name=m&password=x&hunter2":         exitUsage,
		"list redis://:hunter2@ADDR":                                        exitUsage,
		"inspect redis://:hunter2@ADDR":                                     exitUsage,
		"list -reddis=redis://:hunter2@ADDR":                                exitUsage,
		"lint -descriptors redis://:hunter2@ADDR":                           exitUsage,
		"help list": exitOK,
	} {
		c := onRedis(t, "redis://:hunter2@"+addr)
		if out := c.run(code, strings.Fields(strings.ReplaceAll(line, "ADDR", addr))...); strings.Contains(out, "hunter2") {
			t.Errorf("%s printed the password: %s", line, out)
		}
	}
}

func TestOutsideTextCannotDriveTheTerminal(t *testing.T) {
	t.Parallel()
	const hostile = "é\x1b[2J\r\nfit\t\x7f\u009b\u202e\U000e0001"
	for _, asJSON := range []bool{false, true} {
		var out strings.Builder
		p := printer{environment{stdout: &out, stderr: &out}, asJSON}
		p.report(lintReport{Faults: []string{hostile}})
		p.fail(errors.New(hostile))
		lines := strings.Split(strings.TrimSuffix(out.String(), "\n"), "\n")
		if len(lines) != 2 || !strings.Contains(lines[0], "é") || strings.ContainsAny(out.String(), "\x1b\r\t\x7f\u009b\u202e\U000e0001") {
			t.Errorf("output = %q", &out)
		}
		var decoded lintReport
		if asJSON && (json.Unmarshal([]byte(lines[0]), &decoded) != nil || decoded.Faults[0] != hostile) {
			t.Errorf("the JSON does not decode to the text: %s", lines[0])
		}
	}
}
