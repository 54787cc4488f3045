# frozen_string_literal: true

# However a group is left, which in the storm is often by Timeout, no member may outlive it.
class Stress
  outings fan_out: 30, fail_a_group: 20, race: 300, background: 20, branch: 20, schedule_from_thread: 10

  private

  # Yields the group, and a way to schedule a member that is accounted for.
  def audited_group(**)
    begun = []
    ended = []
    Fiber.group(**) do |group|
      yield group, ->(&body) { group.schedule { shielded { member(begun, ended, &body) } } }
    end
  ensure
    check begun.size == ended.size && begun.none?(&:alive?), "a member outlived its group"
  end

  def member(begun, ended, &)
    begun << Fiber.current
    at_waits(&)
  ensure
    nap if toss
    ended << Fiber.current
  end

  def fan_out
    limit = pick([nil, 1, 3])
    running = []
    values = audited_group(limit:) do |_, start|
      Array.new(5) { |index| start.call { within_limit(running, limit || 5) && index } }.map(&:value)
    end
    check values == [0, 1, 2, 3, 4], "a group's values went wrong"
  end

  def within_limit(running, limit)
    check (running << true).size <= limit, "a group went over its limit"
    nap
  ensure
    running.pop
  end

  # Members schedule members and wait for them, with too few places for that.
  def branch
    leaves = audited_group(limit: pick([1, 2])) do |_, start|
      grow = ->(depth) { start.call { depth.zero? ? (toss || nap) && 1 : Array.new(2) { grow.call(depth - 1) }.sum(&:value) } }
      grow.call(2).value
    end
    check leaves == 4, "a group lost a member's member"
  end

  # In the storm, the group may have been left by the time that the thread asks.
  def schedule_from_thread
    audited_group(limit: pick([nil, 1])) do |_, start|
      start.call { nap } if toss
      member = on_thread do
        shielded { start.call { (toss || nap) && :value } }
      rescue FiberError
        nil
      end
      check member.pop&.value == :value, "a member from another thread was lost"
    end
  end

  def fail_a_group
    audited_group do |_, start|
      start.call { sleep }
      start.call { nap && raise(Planned) }
      sleep if toss
    end
    check false, "a group lost its member's error"
  rescue Planned
    nil
  end

  def race
    audited_group do |group, start|
      loser = start.call { sleep }
      check Fiber.join_any([loser], moment).nil?, "join_any returned a live fiber" if toss
      winner = start.call { toss || nap }
      check Fiber.join_any([loser, winner]).equal?(winner), "join_any returned the wrong fiber"
      group.cancel
    end
  end

  def background
    finished = false
    audited_group do |_, start|
      start.call { sleep }.background = true
      start.call { finished = nap }
    end
    check finished, "a group ended before its member"
  end
end
