package redisstore

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
)

// WAIT holds up the rest of its batch too, so it has an upper bound.
const minAckWait, maxAckWait = 50 * time.Millisecond, 5 * time.Second

// exchange makes one round trip, in which it waits for acks replicas, and sets
// the result of each operation. It reports whether the server answered.
//
// It is always a pipeline. That keeps ASKING and WAIT on the connection of their
// write, and go-redis has connections for pipelines that blocking commands cannot take.
func (n *node) exchange(ctx context.Context, limit time.Duration, ops []*operation, acks int64, deadline time.Time) bool {
	var ackWait time.Duration
	w := wait{start: time.Now(), wrote: slices.ContainsFunc(ops, func(op *operation) bool { return op.Work.waits })}
	if w.wrote && acks > 0 {
		// Callers need time to hear that replicas are missing.
		w.asked, ackWait = acks, min(maxAckWait, max(minAckWait, deadline.Sub(w.start)*3/4))
	}
	pipe := n.within(limit, ackWait).Pipeline()
	readReplies := n.queue(ctx, pipe, ops)
	var acked, report *redis.Cmd
	if w.asked > 0 {
		acked = pipe.Do(ctx, "wait", acks, ackWait.Milliseconds())
	}
	recheck := n.answersInfo.Load() && n.recheck.due()
	if recheck {
		w.count, report = n.readCount(ctx, pipe), pipe.Do(ctx, "info")
	} else if w.wrote && n.replicas.exist.Load() {
		w.count, report = n.readCount(ctx, pipe), pipe.Do(ctx, "info", "replication")
	}
	_, _ = pipe.Exec(ctx) // each command carries its own error

	if report != nil {
		if w.report, w.err = readInfo(report); recheck && w.err == nil {
			_ = n.checkSettings(w.report) // the next inspection reports it
		}
	}
	if acked != nil && w.err == nil {
		w.got, w.err = acked.Int64()
	}
	readReplies()
	// A duplicate's WAIT succeeds at once, and so says nothing of the replicas.
	w.wrote = slices.ContainsFunc(ops, func(op *operation) bool { return op.Work.swapped && op.Work.waits })
	unreplicated := n.replicas.judge(w)
	if recheck && n.replicas.missing.Load() {
		go n.askForPrimary()
	}
	for _, op := range ops {
		if op.Work.swapped && op.Work.waits && unreplicated.err != nil {
			op.Work.result = unreplicated
		}
	}
	return ops[0].Work.err == nil || errors.Is(ops[0].Work.err, errUnusual)
}

// queue adds the commands for ops to pipe. The returned function sets their results.
func (n *node) queue(ctx context.Context, pipe redis.Pipeliner, ops []*operation) (readReplies func()) {
	add := func(op *operation, cmd redis.Cmder) {
		if op.Work.asking {
			pipe.Do(ctx, "asking")
		}
		if pipe.Len() <= 1 { // one such command is enough for the pipeline
			cmd = sendOnce{cmd}
		}
		_ = pipe.Process(ctx, cmd)
	}
	var scripted []*operation
	for _, op := range ops {
		if op.Work.via == script {
			scripted = append(slices.Grow(scripted, len(ops)-len(scripted)), op)
		} else {
			add(op, op.Work.native(ctx))
		}
	}
	size, identify := 1, n.store.cluster == nil && n.answersInfo.Load()
	if len(scripted) > 0 && n.sharding.unsharded.Load() {
		size, identify = len(scripted), n.sharding.recheck.due()
	}
	// The script's text is long, and one copy loads it for the rest of the pipeline.
	loads := !n.hasScript.Load() || slices.ContainsFunc(scripted, func(op *operation) bool { return op.Work.resent })
	scripts := make([]*redis.Cmd, 0, len(scripted)/size)
	for group := range slices.Chunk(scripted, size) {
		withText := loads && len(scripts) == 0 || group[0].Work.needsText
		scripts = append(scripts, scriptFor(ctx, group, !withText, identify))
		add(group[0], scripts[len(scripts)-1])
	}

	return func() {
		for _, op := range ops {
			if op.Work.via != script {
				op.Work.result = n.readNative(&op.Work)
			}
		}
		for i, cmd := range scripts {
			group := scripted[i*size:][:size]
			if runID, err := readScript(group, cmd); err != nil {
				setAll(group, n.diagnose(err))
			} else if n.hasScript.Store(true); identify {
				n.sharding.observe(group[0].Work.key, runID)
			}
		}
	}
}

// sendOnce turns off go-redis's resends for a command's pipeline.
type sendOnce struct{ redis.Cmder }

func (sendOnce) NoRetry() bool { return true }
