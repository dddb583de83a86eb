package redisstore

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
)

// failoverTime is how long a missing replica holds new work back. A planned
// failover promotes a replica while the old primary still takes writes, and
// only some seconds later tells the clients. All that the old primary sees
// meanwhile is that a replica has left. With the wait for the next trial, the
// whole hold stays within 10 s.
const failoverTime = 9500 * time.Millisecond

// standing is what is known of a replica.
type standing int

const (
	inStep  standing = iota
	behind           // listed as online, but it has not acknowledged the last write in time
	excused          // behind for longer than failoverTime
	left             // no longer listed as online
)

type member struct {
	standing standing
	since    time.Time // when it was last in step
	joined   time.Time // when it was first seen online, or seen to be back
	caughtUp bool      // with the report before the last, so it may acknowledge the next write
}

// replicaSet follows one primary's replicas from one INFO to the next.
type replicaSet struct {
	members map[string]member // by address
	// expected is how many replicas the primary is known to have had, though this
	// set may never have seen them. It is 0 once they are there or overdue.
	expected      int
	expectedSince time.Time
	lastCount     string // the stored count that has been taken into account
	offset        int64  // the primary's, at the last report
	reported      time.Time
}

// expect holds work back until n replicas are online. A hold under way gets no longer.
func (s *replicaSet) expect(n int, since time.Time) {
	if s.expected == 0 {
		s.expectedSince = since
	}
	s.expected = max(s.expected, n)
}

// observe takes in a round trip that ended now, and the replicas that its report lists.
// It reports whether one that joined during that round trip is not among them.
func (s *replicaSet) observe(w wait, online map[string]int64, now time.Time) (stale bool) {
	if len(online) >= s.expected || now.Sub(s.expectedSince) >= failoverTime {
		s.expected = 0
	}
	for addr, m := range s.members {
		switch _, isOnline := online[addr]; {
		case m.standing == left && now.Sub(m.since) >= failoverTime, m.standing == excused && !isOnline && !m.caughtUp:
			delete(s.members, addr)
		case w.start.Before(m.joined):
			// Round trips overlap, so this report may be older than the one that listed it.
			stale = stale || !isOnline
		case m.standing != left && !isOnline:
			// It may have left long before this round trip, but nothing shows that.
			s.members[addr] = member{standing: left, since: w.start}
		}
	}
	// WAIT tells only how many have acknowledged. They are those that are furthest on.
	offsets := slices.Sorted(maps.Values(online))
	for addr, offset := range online {
		m, waited := s.members[addr], w.asked > 0 && w.err == nil
		if m.joined.IsZero() {
			m.joined = now
		}
		m.caughtUp = offset >= s.offset
		switch acknowledged := len(offsets)-slices.Index(offsets, offset) <= int(w.got); {
		case waited && acknowledged && w.wrote && m.caughtUp, isDenial(w.err): // without WAIT it could never return
			m.standing = inStep
		case waited && !acknowledged && w.got < w.asked:
			if m.caughtUp = false; m.standing == inStep {
				m.since = w.start
			}
			if m.standing = behind; now.Sub(m.since) >= failoverTime {
				m.standing = excused
			}
		case m.standing == left:
			m.standing = behind
		}
		s.members[addr] = m
	}
	s.offset, s.reported = max(s.offset, w.report.number("master_repl_offset")), now
	return stale
}

// demand is what a write needs in order to outlive a failover.
type demand struct {
	acks    int64
	hoped   int64 // further acknowledgements to wait for, by which excused replicas return
	left    bool  // a replica has left lately, so no write is safe
	missing bool  // a write would probably fail
}

// demand counts every replica, since any of them may be the one promoted.
func (s *replicaSet) demand() demand {
	var all, ready [left + 1]int64
	for _, m := range s.members {
		if all[m.standing]++; m.standing == inStep || m.caughtUp {
			ready[m.standing]++
		}
	}
	if all[left] > 0 || s.expected > 0 {
		return demand{left: true, missing: true}
	}
	// A primary that hears from no replica may itself be the one that is cut
	// off, so one must acknowledge even if all are excused.
	acks := max(all[inStep]+all[behind], min(1, all[excused]))
	spare := ready[inStep] + ready[behind] + ready[excused] - acks
	return demand{acks: acks, hoped: max(0, spare), missing: spare < 0}
}

// onlineReplicas returns the acknowledged offsets, by address, from lines such as
// slave0:ip=10.0.0.2,port=6379,state=online,offset=420,lag=0. A replica in its
// first sync is left out. It is listed as online, at offset 0, while it loads its snapshot.
func onlineReplicas(fields info) map[string]int64 {
	online := map[string]int64{}
	for i := 0; fields["slave"+strconv.Itoa(i)] != ""; i++ {
		addr, rest, isOnline := strings.Cut(fields["slave"+strconv.Itoa(i)], ",state=online,offset=")
		if !isOnline || strings.HasPrefix(rest, "0") {
			continue
		}
		// Behind address translation, several replicas can show the same address.
		for _, taken := online[addr]; taken; _, taken = online[addr] {
			addr += "+"
		}
		offset, _, _ := strings.Cut(rest, ",")
		online[addr], _ = strconv.ParseInt(offset, 10, 64)
	}
	return online
}

func (fields info) number(name string) int64 {
	n, _ := strconv.ParseInt(fields[name], 10, 64)
	return n
}

// promoted reports whether a primary got its replication ID by a promotion. One
// that restarts from a snapshot has a former ID too, but no backlog from under it.
// Deleting the snapshot's expired keys can roll the backlog over at once, and then
// only a whole INFO shows that the server has never been a replica.
func (fields info) promoted() bool {
	changedAt := fields.number("second_repl_offset")
	return changedAt > 0 && changedAt != fields.number("repl_backlog_first_byte_offset") && fields["total_net_repl_input_bytes"] != "0"
}
