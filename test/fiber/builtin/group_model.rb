# frozen_string_literal: true

# Usage: ruby group_model.rb TREES [FIRST_SEED [TIME_SLICE]]
# Runs random trees of groups, and checks each group against the rules in scheduler/extra/group/group.h.
# Prints "ok", or each broken rule with the seed of the first tree that broke it.

require "English"
require "timeout"

# Makes a program, as nested arrays of a step's name and its arguments.
class GroupPlan
  LEAVES = %i[nap nap nap nap spin masked_nap raise_error raise_interrupt kill signal stray cancel leave].freeze
  BRANCHES = %i[group group member member member guard guard timeout recover].freeze

  def initialize(seed) = @random = Random.new(seed)
  def tree = group(4)

  private

  def pick(choices) = choices.sample(random: @random)
  def toss = pick([true, false])
  def moment = pick([0, 0, 0.0002, 0.001])
  def steps(depth) = Array.new(@random.rand(1..3)) { depth.positive? && @random.rand < 0.7 ? send(pick(BRANCHES), depth - 1) : leaf }
  def leaf = [pick(LEAVES), moment]

  def group(depth) = [:group, pick([nil, nil, 2, 3]), toss && moment, Array.new(@random.rand(1..2)) { member(depth) } + steps(depth)]
  def member(depth) = [:member, pick([false, false, false, true]), steps(depth)]
  def guard(depth) = [:guard, steps(depth), [[:nap, moment], *(steps(depth / 2) if toss)]]
  def timeout(depth) = [:timeout, pick([0.0001, 0.0005, 0.002]), steps(depth)]
  def recover(depth) = [:recover, steps(depth)]
end

# Runs one. Interrupts come only at waits and in #spin, so that the books are exact.
class GroupModel
  class Planned < StandardError; end
  class Shutdown < Interrupt; end
  Cancel = Fiber::Group::Cancel
  EXPECTED = [Planned, Shutdown, Cancel, SignalException, Timeout::Error, Timeout::ExitException].freeze

  # `errors` have left the block or a member. A `doomed` group has a member that is sure to fail.
  Books = Struct.new(:group, :doomed, :fibers, :errors, :outer_error, :block_ending)

  # Starts a fiber of its own before each that it is asked for, and wraps the block.
  class Meddler < Fiber::BuiltinScheduler
    def fiber(&block)
      super(&proc {})
      super() { block.call(self) }
    end
  end

  attr_reader :broken

  def initialize
    @broken = []
    @reports = []
    @victims = []
    @killed = []
    @signals = [:TERM]
  end

  def run(tree, scheduler, in_fiber)
    scheduler.on_error { |error| @reports << error }
    trap(:USR1) { Fiber.schedule { check ending { nap(0) } == :returned, "membership: a trap handler's fiber was cancelled" } }
    Thread.handle_interrupt(Object => :on_blocking) do
      Fiber.set_scheduler(scheduler)
      root = -> { absorb { catch(:leave) { perform([tree], nil) } } }
      in_fiber ? Fiber.schedule(&root) : root.call
      nil until absorb { scheduler.run || sleep(0) } && !Thread.pending_interrupt?
      scheduler.close
    end
  end

  private

  def check(condition, rule) = condition || (@broken << rule)
  def chain(error) = error.is_a?(Exception) && !error.is_a?(Cancel) ? [error, *chain(error.cause)] : []
  def signal?(ending) = ending.instance_of?(SignalException)
  def perform(steps, books) = steps.each { |name, *arguments| send(name, *arguments, books) }

  def absorb
    yield
    true
  rescue *EXPECTED
    false
  end

  # Tells `observer` how the block ended: :returned, :thrown, :killed or its exception.
  def ending(observer = nil)
    how = :killed
    catch(:leave) do
      yield
      return how = :returned
    end
    how = :thrown
    throw :leave
  rescue Exception => error # rubocop:disable Lint/RescueException
    how = error
    raise
  ensure
    observer&.call(how)
  end

  def nap(time, _books = nil) = sleep(time)
  def masked_nap(time, _books) = Thread.handle_interrupt(Object => :never) { sleep(time) }
  def raise_error(*) = raise(Planned)
  def raise_interrupt(*) = raise(Shutdown)
  def stray(*) = Process.kill(:USR1, Process.pid)
  def cancel(_, books) = books&.group&.cancel
  def leave(*) = throw(:leave)

  def spin(time, _books)
    stop = Process.clock_gettime(Process::CLOCK_MONOTONIC) + time
    Thread.handle_interrupt(Object => :immediate) { nil while Process.clock_gettime(Process::CLOCK_MONOTONIC) < stop }
  end

  def kill(*)
    victim = @victims.shift or return
    @killed << victim
    victim.kill
  end

  # Only one, since a second may cut the clean-up short.
  def signal(*)
    name = @signals.shift or return
    Process.kill(name, Process.pid)
  end

  def timeout(time, steps, books) = recovering(Timeout::Error) { Timeout.timeout(time) { perform(steps, books) } }
  def recover(steps, books) = recovering(Planned) { perform(steps, books) }

  # It does not go on if one of its own ensure clauses, or a Timeout in #spin, may have replaced a kill or a cancellation.
  def recovering(error_class)
    yield
  rescue error_class => error
    raise if Thread.current[:leaving] || (error.is_a?(Timeout::Error) && error.cause&.cause.is_a?(Cancel))
  end

  def guard(steps, clean_up, books)
    how = nil
    ending(->(seen) { how = seen }) { perform(steps, books) }
  ensure
    Thread.current[:leaving] = true if how == :killed || how.is_a?(Cancel)
    undisturbed = ->(seen) { check how == :returned || !seen.is_a?(Cancel), "departure: a cancellation cut an ensure clause short" }
    ending(undisturbed) { Thread.current[:leaving] ? catch(:leave) { perform(clean_up, nil) } : perform(clean_up.first(1), nil) }
  end

  def member(background, steps, books)
    return unless books

    start(books) do
      @victims << Fiber.current
      Fiber.current.background = true if background
      perform(steps, books)
      sleep if books.doomed || background
    end
  end

  def start(books, &)
    books.group.schedule do
      books.fibers << Fiber.current
      catch(:leave) { ending(->(how) { audit_member(books, how) }, &) }
    end
  end

  def audit_member(books, how)
    check how != :killed || @killed.include?(Fiber.current), "cancellation: a member was killed"
    note(books, how)
  end

  def note(books, how)
    return unless how.is_a?(Exception)

    check EXPECTED.include?(how.class), "membership: a #{how.class} took the place of a cancellation"
    check !how.is_a?(Cancel) || !how.cause.is_a?(Planned) || how.cause.equal?(books.outer_error), "departure: a cancellation hid an error"
    books.errors << how unless how.is_a?(Cancel) || how.is_a?(Timeout::ExitException) || signal?(how)
  end

  def group(limit, doom, steps, _outer)
    books = Books.new(nil, doom, [], [], $ERROR_INFO)
    ending(->(how) { audit_group(books, how) }) do
      Fiber.group(limit:) do |group|
        books.group = group
        ending(->(how) { note(books, books.block_ending = how) }) { block(books, steps) }
      end
    end
  end

  def block(books, steps)
    # It inherits the mask, so that it cannot be cancelled before it has begun.
    Thread.handle_interrupt(Object => :never) { start(books) { sleep(books.doomed) && raise(Planned) } } if books.doomed
    perform(steps, books)
    sleep if books.doomed
  end

  def audit_group(books, how)
    check books.fibers.none?(&:alive?), "membership: a member outlived its group"
    check how != :returned || books.errors.empty?, "membership: a group returned although a member had failed"
    check kept?(books.block_ending, how), "departure: what was leaving the block was replaced"
    books.errors.uniq(&:__id__).each do |error|
      count = [how, *@reports].count { |seen| chain(seen).any? { |link| link.equal?(error) } }
      check count == 1, "departure: an error was #{count.zero? ? "lost" : "delivered twice"}"
    end
  end

  def kept?(block, group)
    return true if block == :returned || group == :killed
    return signal?(group) if signal?(block)

    block != :killed && group != :returned && !(block == :thrown && group.is_a?(Planned))
  end
end

trees, first, slice = ARGV
broken = {}
Integer(first || 1).step.take(Integer(trees)).each do |seed|
  model = GroupModel.new
  watchdog = Thread.new do
    sleep 20
    puts broken.values, model.broken.uniq, "hang: seed #{seed}"
    $stdout.flush
    exit! 1
  end
  scheduler = (seed % 3).zero? ? GroupModel::Meddler.new : Fiber::BuiltinScheduler.new
  scheduler.time_slice = Float(slice) if slice
  model.run(GroupPlan.new(seed).tree, scheduler, seed.even?)
  model.broken.each { |rule| broken[rule] ||= "#{rule}: seed #{seed}" }
  watchdog.kill
end
puts broken.empty? ? "ok" : broken.values
exit broken.empty?
