# frozen_string_literal: true

require "pg"
require_relative "helper"
require_relative "servers"

class PostgresTest < LibraryTest
  def setup = @server = PostgresServer.instance

  private

  attr_reader :server

  def connect = release(PG.connect(server.options))

  # Returns a connection that holds a new lock, for which queries made of #blocked wait.
  def lock
    @key = SecureRandom.random_number(2**31)
    connect.tap { |holder| holder.exec("SELECT pg_advisory_lock(#{@key})") }
  end

  def unlock(holder) = holder.exec("SELECT pg_advisory_unlock(#{@key})")
  def blocked(value) = "SELECT #{Integer(value)} AS value FROM pg_advisory_xact_lock_shared(#{@key})"

  def wait_for_blocked(holder, count)
    wait_until { holder.exec("SELECT FROM pg_locks WHERE objid = #{@key} AND NOT granted").ntuples == count }
  end
end
