package event

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

const (
	// logInterval is the least time between two like lines about one method.
	logInterval = time.Second
	// maxTopics bounds the memory of a server whose callers make up method names.
	maxTopics = 4096
)

// Reporter passes events to observers, and writes the log.
type Reporter struct {
	Logger    *slog.Logger
	Observers []func(context.Context, Event)

	mu     sync.Mutex // guards topics
	topics map[topic]history
}

type topic struct{ message, method string }

type history struct {
	last    time.Time
	skipped int
}

// Listens reports whether a call's event would go anywhere.
func (r *Reporter) Listens(ctx context.Context) bool {
	return len(r.Observers) > 0 || r.Logger.Enabled(ctx, slog.LevelDebug)
}

// Report passes an event to the observers, and logs a call's at debug level.
func (r *Reporter) Report(ctx context.Context, e Event, more ...slog.Attr) {
	if !e.Background && r.Logger.Enabled(ctx, slog.LevelDebug) {
		r.Logger.LogAttrs(ctx, slog.LevelDebug, "idempotency: decision", append([]slog.Attr{slog.String("method", e.Method),
			slog.String("outcome", e.Outcome), slog.String("record", e.Record), slog.Duration("elapsed", e.Elapsed)}, more...)...)
	}
	for _, observe := range r.Observers {
		observe(ctx, e)
	}
}

// Log writes a line about trouble, unless a like one was just written.
func (r *Reporter) Log(ctx context.Context, level slog.Level, message, method, record string, err error, more ...slog.Attr) {
	if skipped, ok := r.allow(topic{message, method}); ok {
		r.Logger.LogAttrs(ctx, level, "idempotency: "+message, append([]slog.Attr{slog.String("method", method),
			slog.String("record", record), slog.Any("error", err), slog.Int("skipped", skipped)}, more...)...)
	}
}

// allow also returns how many lines were skipped since the last.
func (r *Reporter) allow(t topic) (skipped int, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.topics == nil || len(r.topics) >= maxTopics {
		r.topics = map[topic]history{}
	}
	past, now := r.topics[t], time.Now()
	if now.Sub(past.last) < logInterval {
		r.topics[t] = history{past.last, past.skipped + 1}
		return 0, false
	}
	r.topics[t] = history{last: now}
	return past.skipped, true
}
