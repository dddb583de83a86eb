package guard

import (
	"cmp"
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/lease"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/record/answer"
)

// maxDeadlineMargin is the most by which waiting ends ahead of the caller's
// deadline, so that the answer still arrives.
const maxDeadlineMargin = 100 * time.Millisecond

// Request is one attempt at a call.
type Request struct {
	Policy *policy.Policy
	// Message is the request of an RPC. A Job has a Body in its place.
	Message proto.Message
	Job     bool
	Body    []byte
	// An RPC's Scope and Key are found in its context and message unless they are set.
	Scope string
	Key   []string
	// LocksOnly is set for a call that needs no key.
	LocksOnly bool
	// WantsReplay is set if the caller asks for a stored response.
	WantsReplay bool
	Headers     Headers // may be nil
}

// Headers has what a handler has set so far, to store with its answer.
type Headers interface {
	Recorded() (header, trailer []*answer.Pair)
}

// Handler does a call's work. It returns nil for a response that cannot be stored.
type Handler func(context.Context) (proto.Message, error)

// Do answers a request from its record, refuses it, or runs handler and records
// the outcome. A panic goes on once the lease is settled.
func (g *Guard) Do(ctx context.Context, req Request, handler Handler) (result Result) {
	c := &Call{guard: g, caller: ctx, ctx: ctx, start: time.Now(), Policy: req.Policy}
	c.headers, c.job, c.locksOnly, c.wantsReplay = req.Headers, req.Job, req.LocksOnly, req.WantsReplay
	c.result.Outcome = event.Panicked // unless something else is decided
	defer c.report()
	c.do(&req, handler)
	c.result.Record = c.Target.Name
	return c.result
}

// do leaves its result in the call, where a panicking handler's is found too.
func (c *Call) do(req *Request, handler Handler) {
	resources, err := c.identify(req)
	if err != nil {
		c.answer(err)
		return
	}
	if c.bypassed {
		c.run(handler)
		return
	}
	details := c.describe(req.Message)
	if err = c.openHolder(); err == nil {
		defer c.holder.Close()
		err = c.acquire(details, resources)
	}
	if err != nil {
		c.answer(err)
		return
	}
	if stop := c.detach(); stop != nil {
		defer stop()
	}
	defer c.cancel(nil)
	c.watchCaller()
	c.run(handler)
}

// identify finds the call's record, and the resources that it must lock.
func (c *Call) identify(req *Request) ([]policy.Resource, error) {
	p := c.Policy
	if req.Message == nil && !req.Job || p.Err != nil {
		return nil, brokenRule{cmp.Or(p.Err, errors.New("the request is not a protobuf message"))}
	}
	if c.bypassed = p.Bypassed(req.Message); c.bypassed || req.LocksOnly {
		key, _ := p.TryKey(c.caller, req.Message)
		c.Target.Entries = key.Entries // which the handler must not see, even so
	}
	if c.bypassed {
		return nil, nil
	}
	resources, err := p.Resources(req.Message)
	if err != nil {
		return nil, invalidRequest(err)
	} else if !req.LocksOnly {
		err = c.guard.identify(c.caller, req, &c.Target)
	}
	return resources, err
}

func (c *Call) openHolder() error {
	p := c.Policy
	return c.guard.Leases.Open(c.caller, &c.holder, lease.Terms{Method: p.Method, Labels: c.labels, Lease: p.Lease, WaitUntil: c.waitUntil(), Owner: c})
}

// answer sets the result of a call whose handler will not run.
func (c *Call) answer(cause error) {
	if finished, ok := errors.AsType[lease.FinishedError](cause); ok {
		c.result = c.replay(finished.Record)
	} else {
		c.result = c.refuse(cause)
	}
}

func (c *Call) waitUntil() time.Time {
	wait := c.Policy.Wait
	if deadline, ok := c.caller.Deadline(); ok {
		left := deadline.Sub(c.start)
		wait = min(wait, left-min(left/5, maxDeadlineMargin))
	}
	return c.start.Add(wait)
}

func (c *Call) report() {
	if !c.guard.Reporter.Listens(c.caller) {
		return
	}
	e := event.Event{
		Method: c.Policy.Method, Outcome: c.result.Outcome, Record: c.Target.Name,
		Elapsed: time.Since(c.start), Waited: c.holder.Waited.Total(), StoreTime: c.holder.StoreTime.Total(),
		PendingWrites: c.guard.Leases.Pending(),
	}
	c.guard.Reporter.Report(c.caller, e, c.labels...)
}
