package core

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
)

// Outcomes. A refusal goes by its reason in lower case.
const (
	OutcomeInProgress      = "in_progress"
	OutcomeResourceBusy    = "resource_busy"
	OutcomeSucceeded       = "succeeded"
	OutcomeAlreadyDone     = "already_done"
	OutcomeReleased        = "released"
	OutcomeKept            = "kept"
	OutcomeDuplicate       = "duplicate"
	OutcomeReplayed        = "replayed"
	OutcomeFailureReplayed = "failure_replayed"
	OutcomeLocked          = "locked"
	OutcomeUnguarded       = "unguarded"
	OutcomeStoreSkipped    = "store_skipped"
	OutcomeCallerLeft      = "caller_left"
	OutcomeMisconfigured   = "misconfigured"
)

// logInterval is the least time between two like lines about one method.
const logInterval = time.Second

// Event has the fields of the public Event, which documents them.
type Event struct {
	Method        string
	Outcome       string
	Record        string
	Background    bool
	Elapsed       time.Duration
	Waited        time.Duration
	StoreTime     time.Duration
	PendingWrites int
}

func (c *Call) report() {
	debug := c.core.Logger.Enabled(c.caller, slog.LevelDebug)
	if !debug && c.core.Observer == nil {
		return
	}
	event := Event{
		Method: c.Policy.Method, Outcome: c.Outcome, Record: c.request.Name,
		Elapsed: time.Since(c.start), Waited: c.work.Waited, StoreTime: c.work.StoreTime,
		PendingWrites: c.core.Engine.Pending(),
	}
	if debug {
		c.core.Logger.LogAttrs(c.caller, slog.LevelDebug, "idempotency: decision", slog.String("method", event.Method),
			slog.String("outcome", event.Outcome), slog.String("record", event.Record), slog.Duration("elapsed", event.Elapsed))
	}
	if c.core.Observer != nil {
		c.core.Observer(c.caller, event)
	}
}

var incidentMessages = map[engine.IncidentKind]string{
	engine.RenewalFailed: "a lease could not be renewed",
	engine.LeaseLost:     "a lease was lost",
	engine.WriteDelayed:  "a record could not be written, and will be retried",
	engine.WriteDropped:  "a record was never written, and may read as abandoned",
}

func (c *Core) reportIncident(incident engine.Incident) {
	ctx := context.Background()
	if incident.Err != nil {
		c.Log(ctx, slog.LevelError, incidentMessages[incident.Kind], incident.Method, incident.Name, incident.Err)
	}
	if c.Observer != nil {
		c.Observer(ctx, Event{
			Method: incident.Method, Outcome: string(incident.Kind), Record: incident.Name,
			Background: true, PendingWrites: c.Engine.Pending(),
		})
	}
}

func (c *Call) log(level slog.Level, message string, err error) {
	c.core.Log(c.caller, level, message, c.Policy.Method, c.request.Name, err)
}

// Log writes a line about trouble, unless a like one was just written.
func (c *Core) Log(ctx context.Context, level slog.Level, message, method, name string, err error) {
	if skipped, ok := c.limiter.allow(logTopic{message, method}); ok {
		c.Logger.LogAttrs(ctx, level, "idempotency: "+message, slog.String("method", method),
			slog.String("record", name), slog.Any("error", err), slog.Int("skipped", skipped))
	}
}

type logTopic struct{ message, method string }

type logLimiter struct {
	mu     sync.Mutex
	topics map[logTopic]logHistory
}

type logHistory struct {
	last    time.Time
	skipped int
}

// allow also returns how many lines were skipped since the last.
func (l *logLimiter) allow(topic logTopic) (skipped int, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.topics == nil {
		l.topics = map[logTopic]logHistory{}
	}
	history, now := l.topics[topic], time.Now()
	if now.Sub(history.last) < logInterval {
		l.topics[topic] = logHistory{history.last, history.skipped + 1}
		return 0, false
	}
	l.topics[topic] = logHistory{last: now}
	return history.skipped, true
}
